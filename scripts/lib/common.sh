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
		/^\[/ { gsub(/[][]/, ""); wanted = 0; for (i = 1; i <= NF; i++) wanted += index(groups, " " $i " "); next }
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
	as_root "$root/scripts/lib/apt-install" "${chosen[@]}" >&2
}

# build FOLDER [MESON OPTION...]: configures if need be, and builds. It is quiet unless it fails.
build() {
	local folder=$1
	configure "$@"
	say "building in $folder"
	quietly ninja -C "$folder" -k 0
}

# configure FOLDER [MESON OPTION...]
configure() {
	if [ ! -e "$1/build.ninja" ]; then
		quietly meson setup "${@:2}" "$1" "$root"
	elif [ $# -gt 1 ]; then
		quietly meson configure "$@"
	fi
}

# configure_musl FOLDER [MESON OPTION...]
configure_musl() {
	[ "$(uname -m)" = x86_64 ] || die "the build for musl is for x86-64 only"
	install_packages build musl
	# The headers of the kernel and of libibverbs, libnl and libsodium serve either libc.
	CC=musl-gcc configure "$1" -Dmusl=true -Dc_link_args=-Wl,-z,relro \
		-Dc_args='-idirafter /usr/include/x86_64-linux-gnu -idirafter /usr/include -fstack-protector-strong' "${@:2}"
}

quietly() {
	local output
	output=$("$@" 2>&1) || die "this failed: $*"$'\n'"$(grep -v '^\[[0-9]*/[0-9]*\]' <<<"$output")"
}

# Sets TEST_RDMA_ADDRESS and TEST_RDMA_ADDRESS6 from the first active port that has an address.
# Fails if this machine has none.
find_rdma_address() {
	local interface
	[ -z "${TEST_RDMA_ADDRESS:-}" ] || return 0
	for interface in $(rdma link show 2>/dev/null | sed -n 's/.* state ACTIVE .* netdev \([^ ]*\).*/\1/p'); do
		TEST_RDMA_ADDRESS=$(first_address -4 "$interface")
		TEST_RDMA_ADDRESS6=$(first_address -6 "$interface")
		if [ -n "$TEST_RDMA_ADDRESS" ]; then
			export TEST_RDMA_ADDRESS TEST_RDMA_ADDRESS6
			return
		fi
	done
	return 1
}

# first_address -4|-6 INTERFACE
first_address() {
	ip -oneline "$1" address show dev "$2" scope global | awk 'NR == 1 { sub("/.*", "", $4); print $4 }'
}
