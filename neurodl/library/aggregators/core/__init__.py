"""The routines that several aggregators share."""
