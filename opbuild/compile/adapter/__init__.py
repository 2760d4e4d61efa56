"""All that knows torch.utils.cpp_extension, which says what flags torch needs and runs the compilers."""
