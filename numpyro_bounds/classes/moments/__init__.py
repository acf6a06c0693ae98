"""What the classes that are linear in their coefficients share."""
