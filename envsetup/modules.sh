# shellcheck shell=bash
# Environment Modules and Lmod, for build.sh and activate.sh. Call it with `set +u`.

_slurmkit_load_modules() { # "NAME NAME ..."
  [[ -n $1 ]] || return 0
  local file name
  # `module` is a shell function, which a batch job or a script may not have inherited.
  for file in "${MODULESHOME:-/nonexistent}/init/${ZSH_NAME:-bash}" \
    /etc/profile.d/{modules,lmod,z00_lmod}.sh /usr/share/{modules,Modules,lmod/lmod}/init/"${ZSH_NAME:-bash}"; do
    if type module >/dev/null 2>&1; then break; fi
    # shellcheck source=/dev/null
    if [[ -r $file ]]; then source "$file"; fi
  done
  if ! type module >/dev/null 2>&1; then
    echo "slurmkit: error: cannot load $1: $(uname -n) has no \`module\` command" >&2
    echo "  hint: Set MODULESHOME, or build without modules: envsetup/build.sh --module ''." >&2
    return 1
  fi
  while IFS= read -r name <&3; do
    [[ -n $name ]] || continue
    module load "$name" && continue
    echo "slurmkit: error: \`module load $name\` failed on $(uname -n)" >&2
    echo "  hint: Pick a name from \`module avail\` and give it to envsetup/build.sh --module." >&2
    return 1
  done 3< <(tr ' ' '\n' <<<"$1")
}
