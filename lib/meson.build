lib_includes = [public_includes, include_directories('.')]
lib_sources = []

subdir('base')
subdir('cm')
subdir('wait')
subdir('transport')
subdir('rsocket')

if get_option('musl')
  subdir_done()
endif

# Every name is global here: the tests and the preload link this, and the version scripts hide it.
lib_internal = static_library('internal', lib_sources,
  include_directories: lib_includes,
  dependencies: [threads, ibverbs, libnl],
  pic: true)

lib_internal_dep = declare_dependency(
  link_with: lib_internal,
  include_directories: lib_includes,
  dependencies: [threads, ibverbs, libnl])

# A call passes through a dozen small files, so what is shipped is optimised as one. It has its own
# copy of the code, since the tests, which link the archives, would each take as long to link.
whole_program_args = []
lib_shipped = lib_internal
if (cc.get_id() == 'gcc' and not get_option('invariants') and get_option('b_sanitize') == 'none'
    and not get_option('b_lto'))
  whole_program_args = ['-flto=auto']
  lib_shipped = static_library('shipped', lib_sources,
    include_directories: lib_includes,
    c_args: [whole_program_args, '-fno-semantic-interposition'],
    dependencies: [threads, ibverbs, libnl],
    pic: true)
endif

rdmacm_version = '1.5.0'
rdmacm_libdir = get_option('replace_system') ? get_option('libdir') : private_libdir
rdmacm_map = meson.current_source_dir() / 'librdmacm.map'

# It cannot be unloaded, since its thread may still be running.
librdmacm = shared_library('rdmacm',
  link_whole: lib_shipped,
  dependencies: [threads, ibverbs, libnl],
  link_args: [whole_program_args, prefix_maps,
    '-Wl,--version-script=' + rdmacm_map, '-Wl,-Bsymbolic-functions', '-Wl,-z,nodelete'],
  link_depends: rdmacm_map,
  version: rdmacm_version,
  install: true,
  install_dir: rdmacm_libdir)

# The archive holds one prelinked object, in which only the version script's names are global.
keep_public_names = []
foreach line : import('fs').read(rdmacm_map).split('\n')
  if line.startswith('\tr')
    keep_public_names += '--keep-global-symbol=' + line.strip().strip(';')
  endif
endforeach

prelinked = custom_target(
  input: lib_internal,
  output: 'prelinked.o',
  command: [cc.cmd_array(), '-r', '-nostdlib', '-o', '@OUTPUT@',
    cc.get_id() == 'gcc' ? '-flinker-output=nolto-rel' : [],
    '-Wl,--build-id=none', '-Wl,--whole-archive', '@INPUT@'])

localized = custom_target(
  input: prelinked,
  output: 'rdmacm.o',
  command: [find_program('objcopy'), keep_public_names, '@INPUT@', '@OUTPUT@'])

librdmacm_archive = custom_target(
  input: localized,
  output: 'librdmacm.a',
  command: [find_program('ar'), 'rcsD', '@OUTPUT@', '@INPUT@'],
  install: true,
  install_dir: rdmacm_libdir)

# Outside the loader's path, a program needs to be told where the library is.
configure_file(
  input: 'librdmacm.pc.in',
  output: 'librdmacm.pc',
  configuration: {
    'prefix': get_option('prefix'),
    'libdir': '${prefix}' / rdmacm_libdir,
    'includedir': '${prefix}' / public_includedir,
    'version': rdmacm_version,
    'rpath': get_option('replace_system') ? '' : '-Wl,-rpath,${libdir} ',
  },
  install_dir: rdmacm_libdir / 'pkgconfig')
