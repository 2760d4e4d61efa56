"""Implements torch's and DeepSpeed's interfaces for building ops. Each interface produces an OpSpec."""
