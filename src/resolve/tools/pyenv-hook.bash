# shellcheck shell=bash
# pyenv has a hook that rewrites its shims after each `pip install`. They are read-only in a box, so an install that has
# worked would end with an error. This hook is read first, and leaves that one out.
command_line=("$@")
source() { [[ $1 == */pip-rehash.bash ]] || builtin source "$1" "${command_line[@]}"; }
