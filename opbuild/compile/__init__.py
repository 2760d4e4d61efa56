"""The only user of torch.utils.cpp_extension, which here builds and never loads."""
