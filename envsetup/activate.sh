# shellcheck shell=bash
# Enter the environment that envsetup/build.sh made, from any folder, in bash or zsh:
#
#   source envsetup/activate.sh
#
# SLURMKIT_ENV names another venv or conda environment for this once.

_slurmkit_activate() { # THIS_FILE
  local here env_dir='' modules='' strict=$- loaded=0
  here=$(CDPATH='' builtin cd -- "$(dirname -- "$1")" >/dev/null && pwd) || return
  # shellcheck source=/dev/null
  if [[ -f $here/choices.sh ]]; then source "$here/choices.sh"; fi
  env_dir=${SLURMKIT_ENV:-${env_dir:-${here%/*}/.venv}}
  if [[ ! -f $env_dir/bin/slurmkit ]]; then
    echo "slurmkit: error: the environment is not built: $env_dir has no bin/slurmkit" >&2
    echo "  hint: On a login node, run \`make env\` in ${here%/*}." >&2
    return 1
  fi
  env_dir=$(CDPATH='' builtin cd -- "$env_dir" >/dev/null && pwd)

  set +u # Module systems and conda's hooks read unset variables.
  # shellcheck source=envsetup/modules.sh
  source "$here/modules.sh"
  _slurmkit_load_modules "$modules" && _slurmkit_enter "$env_dir" || loaded=1
  if [[ $strict == *u* ]]; then set -u; fi
  unset -f _slurmkit_load_modules
  ((loaded == 0)) || return 1

  if [[ ! -x $env_dir/bin/python ]]; then
    echo "slurmkit: error: $env_dir/bin/python leads to no Python on $(uname -n)" >&2
    echo "  hint: Build with a Python that every node has: envsetup/build.sh --module NAME." >&2
    return 1
  fi
  export SLURMKIT_ACTIVATE=$here/activate.sh # So `slurmkit submit` and `slurmkit shell` enter it too.
}

_slurmkit_enter() { # ENV_DIR
  if [[ -d $1/conda-meta ]]; then # Compute nodes often have the environment, but no conda.
    export CONDA_PREFIX=$1
    local hook
    while IFS= read -r hook <&3; do
      # shellcheck source=/dev/null
      source "$hook"
    done 3< <(find "$1/etc/conda/activate.d" -name '*.sh' 2>/dev/null | sort)
  else
    # shellcheck source=/dev/null
    source "$1/bin/activate" || return
  fi
  [[ $PATH == "$1/bin:"* ]] || export PATH=$1/bin:$PATH
  hash -r
}

if _slurmkit_activate "${BASH_SOURCE[0]:-$0}"; then
  unset -f _slurmkit_activate _slurmkit_enter
else
  unset -f _slurmkit_activate _slurmkit_enter
  return 1
fi
