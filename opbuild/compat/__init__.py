"""The interfaces of DeepSpeed's builder classes and native Adam modules, without DeepSpeed."""
