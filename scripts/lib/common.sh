# shellcheck shell=bash
# What the scripts share: messages, and installing packages.

root=$(realpath "$(dirname "${BASH_SOURCE[0]}")/../..")
# Debian keeps servers and network tools off an ordinary user's path.
PATH=$PATH:/usr/sbin:/sbin

say() {
	echo "${0##*/}: $*" >&2
}

die() {
	say "$@"
	exit 1
}

# usage STATUS: prints the comment that opens the script, and exits.
usage() {
	sed -n '2,/^[^#]/s/^# \?//p' "$0" >&$(($1 ? 2 : 1))
	exit "$1"
}

as_root() {
	if [ "$(id -u)" = 0 ]; then
		"$@"
	elif command -v sudo >/dev/null; then
		sudo "$@"
	else
		die "there is no sudo here; run this as root, then try again: $*"
	fi
}

# first_available PACKAGE...: prints the first that the distribution has.
first_available() {
	local package
	for package; do
		if [[ $(LC_ALL=C apt-cache policy "$package") =~ Candidate:\ [0-9] ]]; then
			echo "$package"
			return
		fi
	done
	return 1
}

# missing_packages GROUP...: prints the lines of scripts/packages that nothing installed satisfies.
missing_packages() {
	dpkg-query -W -f '${db:Status-Status} ${Package} ${Provides}\n' | awk -v groups=" $* " '
		NR == FNR { if ($1 == "installed") for (i = 2; i <= NF; i++) { sub(",", "", $i); have[$i] } next }
		{ sub(/ *#.*/, "") }
		/^\[/ { wanted = index(groups, " " substr($1, 2, length($1) - 2) " "); next }
		wanted && NF { for (i = 1; i <= NF; i++) if ($i in have) next; if (!seen[$0]++) print }
	' - "$root/scripts/packages"
}

# install_packages GROUP...
install_packages() {
	local missing choices package chosen=()
	if ! command -v apt-get >/dev/null; then
		say "without apt, see to it that scripts/packages is installed (groups: $*)"
		return
	fi
	mapfile -t missing < <(missing_packages "$@")
	[ ${#missing[@]} -gt 0 ] || return 0
	say "installing with apt-get, as root: ${missing[*]%% *}"
	as_root apt-get -qq update || say "going on with the package lists as they are"
	for choices in "${missing[@]}"; do
		# shellcheck disable=SC2086 # one word for each choice
		package=$(first_available $choices) || die "this distribution has no package $choices"
		chosen+=("$package")
	done
	as_root env DEBIAN_FRONTEND=noninteractive apt-get -qq -o DPkg::Lock::Timeout=300 \
		install --no-install-recommends "${chosen[@]}" >&2
}
