"""The server of one step of a diffusers pipeline. It is a stage's service like any other."""
