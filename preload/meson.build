preload_includes = [lib_includes, include_directories('.')]
preload_sources = []
# The files that define libc's names, and so go into nothing but the preload itself.
wrapper_sources = []

# A thread's variables are reached without a call, which a signal handler needs.
tls_args = ['-ftls-model=initial-exec', '-DHAS_STATIC_TLS']

subdir('loader')
subdir('core')
subdir('peer')
subdir('lease')
subdir('stream')
subdir('direct')
subdir('libc')
subdir('go')

# A sanitized build has no first stage, which would keep out of a sanitizer's way.
has_loader = get_option('b_sanitize') == 'none'
# Each segment costs every program's start a system call.
few_segments = cc.get_supported_link_arguments('-Wl,-z,noseparate-code')

# libc's headers must not rename the functions that we define, nor promise that a program passes no
# NULL: the kernel answers that with EFAULT.
wrapper_args = ['-U_FILE_OFFSET_BITS', '-U_FORTIFY_SOURCE', '-fno-delete-null-pointer-checks',
  cc.get_supported_arguments('-Wno-missing-attributes', '-Wno-maybe-uninitialized', '-Wno-nonnull-compare',
    '-Wno-pointer-bool-conversion')]
main_link_args = [prefix_maps, few_segments,
  '-Wl,--exclude-libs,ALL', '-Wl,-Bsymbolic-functions', '-Wl,-z,now', '-Wl,-z,nodelete']

if get_option('musl')
  # musl cannot load initial-exec variables late. But it gives every thread its copy at once, so a
  # signal handler may use the ordinary kind.
  musl_header = meson.project_source_root() / 'lib/base/musl.h'
  librspreload = shared_library('rspreload-musl', 'libc/musl.c', 'core/late_libraries.c',
    lib_sources, preload_sources, rules_sources, status_sources, wrapper_sources,
    include_directories: preload_includes,
    c_args: [wrapper_args, '-mtls-dialect=gnu2', '-include', musl_header],
    link_with: loader_lookup,
    dependencies: [threads, ibverbs, libnl, sodium],
    link_args: main_link_args,
    gnu_symbol_visibility: 'hidden')
else
  preload_internal = static_library('preload', preload_sources, rules_sources, status_sources,
    include_directories: preload_includes,
    c_args: tls_args,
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
      c_args: [whole_program_args, tls_args],
      dependencies: [threads, ibverbs, libnl, sodium],
      gnu_symbol_visibility: 'hidden',
      pic: true)
  endif

  # Its functions have other types than their callers use, which the optimiser must not see.
  late_libraries = static_library('late', 'core/late_libraries.c',
    include_directories: preload_includes,
    c_args: '-fno-lto',
    dependencies: ibverbs.partial_dependency(compile_args: true),
    gnu_symbol_visibility: 'hidden',
    pic: true)

  librspreload = shared_library(has_loader ? 'rspreload-main' : 'rspreload', wrapper_sources,
    include_directories: preload_includes,
    c_args: [whole_program_args, tls_args, wrapper_args],
    link_with: [preload_code, loader_lookup],
    link_whole: late_libraries,
    dependencies: [lib_internal_dep, sodium, cc.find_library('dl', required: false)],
    link_args: [whole_program_args, main_link_args],
    gnu_symbol_visibility: 'hidden',
    install: true,
    install_dir: private_libdir)
endif

if has_loader
  exports = custom_target(
    input: librspreload,
    output: 'exports.h',
    command: [find_program('loader/list-exports'), find_program('nm'), '@INPUT@'],
    capture: true)
  # Before glibc 2.34, dlopen() and threads are libraries that a program may lack.
  old_glibc = cc.has_function('dlopen') ? [] : ['-Wl,--no-as-needed', '-ldl', '-lpthread']
  shared_library('rspreload', 'loader/loader.c', exports,
    include_directories: preload_includes,
    c_args: loader_args,
    link_with: loader_lookup,
    link_args: [prefix_maps, few_segments, '-nostdlib', '-Wl,-z,norelro', '-Wl,-z,nodelete', old_glibc],
    gnu_symbol_visibility: 'hidden',
    install: true,
    install_dir: private_libdir)
endif

if not get_option('musl')
  subdir('command')
endif
