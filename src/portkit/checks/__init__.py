"""The checks that stand between a checkpoint and a wrong file."""
