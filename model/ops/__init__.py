"""The layers and operators that the networks are made of."""
