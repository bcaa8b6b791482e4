"""What is built from audits and attacks: sweeps, comparisons and gradient statistics."""
