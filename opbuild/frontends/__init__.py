"""Offers the interfaces of torch and DeepSpeed, each of which makes an OpSpec."""
