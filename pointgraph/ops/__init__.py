"""Operations: tensors and patterns in, never a module."""
