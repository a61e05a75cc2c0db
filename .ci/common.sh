# Shared by the checks that work outside the checkout, in a folder that goes when they end.
set -euo pipefail
root=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
export PIP_DISABLE_PIP_VERSION_CHECK=1 OPREG_CACHE_DIR="$scratch/cache"
# Tests start many interpreters, and each would compile all that it imports.
unset PYTHONPATH PYTHONDONTWRITEBYTECODE

# copy_of FOLDER [PATHS...]: the checkout's files, without what was built in it.
copy_of() {
  mkdir -p "$1"
  git -C "$root" ls-files -z --cached --others --exclude-standard -- "${@:2}" |
    tar -C "$root" --null --ignore-failed-read -T - -cf - | tar -C "$1" -xf -
}

# environment NAME PYTHON PIP_ARGUMENTS...: a clean environment in $scratch/NAME.
environment() {
  "$2" -m venv "$scratch/$1" &&
    "$scratch/$1/bin/python" -m pip install --quiet "${@:3}"
}
