#!/usr/bin/env bash
# Usage: tools/create_venv.sh VENV_DIRECTORY, from the directory that contains .python-version.
# Creates a virtual environment with that Python version, or keeps an existing one that has it.
# $PYTHON overrides the search for the interpreter.
set -euo pipefail
venv_directory=$1
required_version=$(<.python-version)

exit_with_error() {
  printf '%s\n' "$@" >&2
  exit 1
}

# A pyenv shim is on PATH even if its version is not selected, and PYENV_VERSION selects it.
export PYENV_VERSION=$required_version

has_required_version() {
  [ "$("$1" -c 'import sys; print(*sys.version_info[:2], sep=".")' 2>/dev/null)" = "$required_version" ]
}

find_interpreter() {
  local candidate
  while read -r candidate; do
    if has_required_version "$candidate"; then
      echo "$candidate"
      return
    fi
  done < <(type -aP "${PYTHON:-python$required_version}")
  return 1
}

if [ -f "$venv_directory/pyvenv.cfg" ] && [ ! "$venv_directory" -ef . ]; then
  # pip is missing if the creation of the environment was interrupted.
  if has_required_version "$venv_directory/bin/python" && [ -e "$venv_directory/bin/pip" ]; then
    exit 0
  fi
elif [ -e "$venv_directory" ] && [ -n "$(ls -A "$venv_directory")" ]; then
  exit_with_error "$venv_directory exists and is not a virtual environment." \
    "Move it, or choose another directory: make install VENV=DIRECTORY"
fi

interpreter=$(find_interpreter) || exit_with_error \
  "Python $required_version is required, and no ${PYTHON:-python$required_version} of that version was found." \
  "Install it with your package manager, or with one of:" \
  "  uv python install $required_version" \
  "  pyenv install $required_version" \
  "If it is not on PATH, run: make install PYTHON=/path/to/python$required_version"

echo "Creating $venv_directory with $interpreter"
"$interpreter" -m venv --clear "$venv_directory"
