"""Describes the compilers' options, and reads the flags that users wrote."""
