preload_sources += files('history.c', 'pairing.c', 'partner.c', 'peer.c', 'spare.c')

preload_sources += files('in_directory.c', 'in_namespace.c', 'local_proof.c', 'packet.c',
  'shm_pairing.c', 'syn_secret.c')

preload_sources += files('verbs.c', 'verbs_claim.c', 'verbs_hosts.c',
  'verbs_offer.c',
  'verbs_paths.c', 'verbs_proof.c')

# Whatever links preload_sources needs this. It is static and hidden, so that it cannot clash with
# a copy of the program's own.
sodium = declare_dependency(
  dependencies: dependency('libsodium', static: true),
  link_args: '-Wl,--exclude-libs,libsodium.a')
