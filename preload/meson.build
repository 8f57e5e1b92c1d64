preload_includes = [lib_includes, include_directories('.')]
preload_sources = []
# The files that define libc's names, and so go into nothing but the preload itself.
wrapper_sources = []

subdir('core')
subdir('peer')
subdir('lease')
subdir('stream')
subdir('direct')
subdir('libc')

preload_internal = static_library('preload', preload_sources, rules_sources, status_sources,
  include_directories: preload_includes,
  dependencies: [lib_internal_dep, sodium],
  gnu_symbol_visibility: 'hidden',
  pic: true)

preload_internal_dep = declare_dependency(
  link_with: preload_internal,
  include_directories: preload_includes,
  dependencies: [lib_internal_dep, sodium])

preload_code = preload_internal
if whole_program_args.length() > 0
  preload_code = static_library('whole', lib_sources, preload_sources, rules_sources, status_sources,
    include_directories: preload_includes,
    c_args: whole_program_args,
    dependencies: [threads, ibverbs, libnl, sodium],
    gnu_symbol_visibility: 'hidden',
    pic: true)
endif

librspreload = shared_library('rspreload', wrapper_sources,
  include_directories: preload_includes,
  # libc's headers must not rename the functions that we define, nor promise that a program passes
  # no NULL: the kernel answers that with EFAULT.
  c_args: [whole_program_args, '-U_FILE_OFFSET_BITS', '-U_FORTIFY_SOURCE', '-fno-delete-null-pointer-checks',
    cc.get_supported_arguments('-Wno-missing-attributes', '-Wno-maybe-uninitialized', '-Wno-nonnull-compare',
      '-Wno-pointer-bool-conversion')],
  link_with: preload_code,
  dependencies: [lib_internal_dep, sodium, cc.find_library('dl', required: false)],
  link_args: [whole_program_args, prefix_maps,
    '-Wl,--exclude-libs,ALL', '-Wl,-Bsymbolic-functions', '-Wl,-z,now', '-Wl,-z,nodelete'],
  gnu_symbol_visibility: 'hidden',
  install: true,
  install_dir: private_libdir)

subdir('command')
