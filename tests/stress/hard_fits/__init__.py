"""Random hard fits, each judged against a maximum that is found without the library.

python -m tests.stress.hard_fits [count] [--seed 0] [--only gamma float32] [--show 3]
"""
