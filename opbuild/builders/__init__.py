"""Builder classes with the interface of the ones in DeepSpeed."""
