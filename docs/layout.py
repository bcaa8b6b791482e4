"""A MkDocs hook that lays the site out as the repository is, so that each link works in both."""

from pathlib import Path

from mkdocs.structure.files import File, Files

PAGES = ("README.md", "CHANGELOG.md", "docs/*.md", "docs/*.css", "docs/images/*", "benchmarks/results/experiments/*")


def on_files(files, config):
    root = Path(config.config_file_path).parent
    paths = [path.relative_to(root).as_posix() for pattern in PAGES for path in root.glob(pattern)]
    theme = [file for file in files if file.src_dir != config.docs_dir]
    return Files([*theme, *(File(path, str(root), config.site_dir, config.use_directory_urls) for path in paths)])
