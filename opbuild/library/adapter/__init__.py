"""Holds all that knows torch.utils.cpp_extension, which says what flags torch needs and drives ninja."""
