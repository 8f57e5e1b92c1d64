# shellcheck shell=bash disable=SC2154 # lab-image.sh sets image
# Soft-iWARP for the lab. Debian's kernel leaves it out, so it is built from that kernel's source.

# build_siw FOLDER RELEASE: leaves siw.ko there.
build_siw() {
	local series packages archive
	series=$(cut -d. -f1,2 <<<"$2")
	mapfile -t packages < <(LC_ALL=C apt-cache depends "linux-headers-$2" |
		awk '$1 == "Depends:" && $2 ~ /^linux-(headers|kbuild)-/ { print $2 }')
	[ ${#packages[@]} -gt 0 ] || die "apt no longer has the headers of $2: delete $image, and try again"
	say "building siw for $2"
	mkdir -p "$1/siw"
	(cd "$1" && apt-get -qq -o APT::Sandbox::User=root download \
		"linux-headers-$2" "${packages[@]}" "linux-source-$series")
	for archive in "$1"/*.deb; do
		dpkg -x "$archive" "$1"
	done
	tar -C "$1/siw" -xf "$1/usr/src/linux-source-$series.tar.xz" --strip-components=5 \
		"linux-source-$series/drivers/infiniband/sw/siw"
	# The headers expect to be installed.
	sed -i "s| /usr/src/| $1/usr/src/|" "$1/usr/src/linux-headers-$2/Makefile"
	quietly make -C "$1/usr/src/linux-headers-$2" M="$1/siw" CONFIG_RDMA_SIW=m \
		CONFIG_DEBUG_INFO_BTF_MODULES= modules
	strip --strip-debug -o "$1/siw.ko" "$1/siw/siw.ko"
}

# Leaves $image/siw.ko, unless the kernel has a module of its own.
prepare_siw() {
	local lock release
	release=$(ls "$image/lib/modules")
	exec {lock}>"$image.siw.lock"
	flock "$lock"
	if [ ! -e "$image/siw.ko" ] && ! grep -q '/siw\.ko' "$image/lib/modules/$release/modules.dep"; then
		install_packages lab-siw
		rm -rf "$image/siw.d"
		build_siw "$image/siw.d" "$release"
		mv "$image/siw.d/siw.ko" "$image/"
		rm -r "$image/siw.d"
	fi
	exec {lock}>&-
}
