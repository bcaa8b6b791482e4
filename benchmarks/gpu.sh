#!/bin/sh
# All that a GPU can show, in order of worth: sh benchmarks/gpu.sh CIFAR10 [REFERENCE.py PHOTOS]
# It runs from a bare checkout, and goes on past a part whose peers are not installed.
export PYTHONPATH="$(dirname "$0")/../src:$PYTHONPATH"
python3 -m pytest -q -k "gpu or cuda"
python3 benchmarks/training.py --data "$1" --device cuda --limit 20000
[ -z "$3" ] || python3 benchmarks/barrage.py "$2" "$3" --device cuda
python3 benchmarks/audit.py "$1" --device cuda --name audit-cuda
