"""Pattern matching on IR: stages, reductions, contractions, intrinsics and software pipelines."""
