"""The torch.library ops, one a file: schema, argument checks, fake and reference."""
