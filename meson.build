project('rspreload', 'c',
  version: '0.1.0',
  license: 'BSD-2-Clause',
  meson_version: '>=1.0',
  default_options: ['c_std=gnu11', 'warning_level=2', 'buildtype=debugoptimized', 'sysconfdir=/etc'])

cc = meson.get_compiler('c')
settings_dir = get_option('prefix') / get_option('sysconfdir') / 'rdma/rsocket'
private_libdir = get_option('libdir') / 'rsocket'

add_project_arguments(
  '-D_GNU_SOURCE',
  '-DSETTINGS_DIR="@0@"'.format(settings_dir),
  '-DPROJECT_VERSION="@0@"'.format(meson.project_version()),
  cc.get_supported_arguments('-fno-semantic-interposition', '-Wshadow', '-Wmissing-prototypes'),
  language: 'c')

threads = dependency('threads')
ibverbs = dependency('libibverbs')
libnl = dependency('libnl-3.0')

subdir('include')
subdir('lib')
subdir('preload')
if get_option('tests')
  subdir('tests')
endif
