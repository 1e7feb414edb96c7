"""Random programs, run through the compiler and compared with the evaluator."""
