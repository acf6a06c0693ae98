"""The program, and the two solvers. Neither knows a model class."""
