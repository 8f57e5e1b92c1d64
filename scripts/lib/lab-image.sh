# shellcheck shell=bash disable=SC2154 # common.sh sets root
# What the lab boots: a kernel from the distribution's packages, unpacked but not installed.

# kernel_packages METAPACKAGE: Ubuntu splits the modules off, one dependency further down.
kernel_packages() {
	local package
	for package in $(LC_ALL=C apt-cache depends "$1" |
		awk '$1 == "Depends:" && $2 ~ /^linux-(image|binary|modules|modules-extra)-[0-9]/ { print $2 }'); do
		echo "$package"
		kernel_packages "$package"
	done
}

# unpack_kernel FOLDER: leaves vmlinuz and lib/modules there.
unpack_kernel() {
	local metapackage packages archive
	metapackage=${LAB_KERNEL:-$(first_available linux-image-6.12-amd64 linux-image-amd64 linux-image-generic)} ||
		die "apt knows no kernel package: run apt-get update, or set LAB_KERNEL"
	mapfile -t packages < <(kernel_packages "$metapackage" | sort -u)
	[ ${#packages[@]} -gt 0 ] || die "$metapackage is not a kernel metapackage"
	say "unpacking ${packages[*]} into $image"
	mkdir -p "$1"/{packages,lib}
	(cd "$1/packages" && apt-get -qq -o APT::Sandbox::User=root download "${packages[@]}")
	for archive in "$1"/packages/*.deb; do
		dpkg -x "$archive" "$1/packages"
	done
	mv "$(find "$1/packages" -type f -name 'vmlinuz*' -print -quit)" "$1/vmlinuz"
	mv "$(find "$1/packages" -maxdepth 3 -path '*/lib/modules' -print -quit)" "$1/lib/"
	rm -r "$1/packages"
	depmod -b "$1" "$(ls "$1/lib/modules")"
}

# The initial RAM disk has the modules that every boot needs, unpacked, since unpacking is slow
# in the guest. The rest (nftables, veth, SMC, netem...) load on demand, as on any machine.
build_initrd() {
	local tree=$image/initrd.d module file name
	rm -rf "$tree"
	mkdir -p "$tree"/{bin,modules,lower,upper,root,dev}
	cp /bin/busybox "$tree/bin/"
	install "$root/scripts/lib/lab-init" "$tree/init"
	for module in virtio_pci 9pnet_virtio 9p overlay virtio_net dummy crc32_generic rdma_rxe \
		rdma_ucm tcp_diag unix_diag; do
		# What one kernel has as a module, another has built in or does without.
		modprobe -C /dev/null -d "$image" -S "$(ls "$image/lib/modules")" \
			--show-depends "$module" 2>/dev/null || true
	done | sed -n 's/^insmod \(.*[^ ]\) *$/\1/p' | awk '!seen[$0]++' | while read -r file; do
		name=$(basename "${file%.ko*}")
		case $file in
		*.zst) zstd -dcq "$file" ;;
		*) xz -dcf "$file" ;;
		esac >"$tree/modules/$name"
		echo "$name" >>"$tree/modules/order"
	done
	cc -O2 -D_GNU_SOURCE -o "$tree/on-peer" "$root/scripts/lib/on-peer.c"
	(cd "$tree" && find . | cpio --quiet -o -H newc -R 0:0) >"$image/initrd.new"
	mv "$image/initrd.new" "$image/initrd"
	rm -r "$tree"
}

# Sets $image to a folder with vmlinuz, initrd and lib/modules.
prepare_image() {
	local lock recipe
	image=$(realpath -m "${LAB_CACHE:-${XDG_CACHE_HOME:-$HOME/.cache}/rspreload/lab}/${LAB_KERNEL:-default}")
	mkdir -p "${image%/*}"
	exec {lock}>"$image.lock"
	flock "$lock"
	if [ ! -d "$image" ]; then
		rm -rf "$image.new"
		unpack_kernel "$image.new"
		mv "$image.new" "$image"
	fi
	recipe=$(cat "$root"/scripts/lib/{lab-image.sh,lab-init,on-peer.c} | sha256sum)
	if [ "$recipe" != "$(cat "$image/recipe" 2>/dev/null)" ]; then
		build_initrd
		echo "$recipe" >"$image/recipe"
	fi
	exec {lock}>&-
}
