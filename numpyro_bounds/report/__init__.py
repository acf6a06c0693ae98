"""What users read: results, wording, diagnostics, plots and ArviZ data."""
