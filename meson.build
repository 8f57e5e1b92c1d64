project('rspreload', 'c',
  version: '0.2.0',
  license: 'BSD-2-Clause',
  meson_version: '>=1.0',
  default_options: ['c_std=gnu11', 'warning_level=2', 'buildtype=debugoptimized', 'sysconfdir=/etc'])

cc = meson.get_compiler('c')
settings_dir = get_option('prefix') / get_option('sysconfdir') / 'rdma/rsocket'
private_libdir = get_option('libdir') / 'rsocket'
examples_dir = get_option('datadir') / 'doc/rspreload/examples'

add_project_arguments(
  '-D_GNU_SOURCE',
  '-DCHECKS_INVARIANTS=@0@'.format(get_option('invariants').to_int()),
  '-DSETTINGS_DIR="@0@"'.format(settings_dir),
  '-DPROJECT_VERSION="@0@"'.format(meson.project_version()),
  cc.get_supported_arguments('-fno-semantic-interposition', '-Wshadow', '-Wmissing-prototypes'),
  language: 'c')

# Where the sources and the build lie must not show in what is installed. Meson names sources by
# their path from the build folder.
path_to_sources = run_command('realpath', '--relative-to', meson.project_build_root(),
  meson.project_source_root(), check: true).stdout().strip()
prefix_maps = [
  '-ffile-prefix-map=@0@=.'.format(meson.project_source_root()),
  '-ffile-prefix-map=@0@=.'.format(meson.project_build_root()),
  '-ffile-prefix-map=@0@/='.format(path_to_sources),
]
add_project_arguments(prefix_maps, language: 'c')

threads = dependency('threads')
ibverbs = dependency('libibverbs')
libnl = dependency('libnl-3.0')

if get_option('portable')
  add_project_arguments('-include', meson.project_source_root() / 'lib/base/old_glibc.h', language: 'c')
endif
# This machine's libraries need its own glibc. The preload and the command load them late.
if get_option('portable') or get_option('musl')
  ibverbs = ibverbs.partial_dependency(compile_args: true)
  libnl = libnl.partial_dependency(compile_args: true)
endif

subdir('include')
subdir('lib')
subdir('preload')
if not get_option('musl')
  subdir('conf')
  subdir('docs')
endif

builds_tests = get_option('tests') == 'true'
if get_option('tests') == 'auto'
  builds_tests = (dependency('check', required: false).found()
    and dependency('liburing', static: true, required: false).found()
    and cc.links('int main(void) { return 0; }', args: '-static', name: 'a static program'))
endif
summary('Tests', builds_tests)
if builds_tests
  subdir(get_option('musl') ? 'tests/musl/suites' : 'tests')
endif
