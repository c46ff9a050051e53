"""The queue of jobs on the head, and the actor that runs each."""
