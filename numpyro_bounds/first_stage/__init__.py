"""Everything before the outcome's model: adjustment, instruments and flows."""
