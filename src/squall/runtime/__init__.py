"""Running a model: seeding, memory, processes, files, and fast execution."""
