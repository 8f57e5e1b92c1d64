lib_includes = [public_includes, include_directories('.')]
lib_sources = []

subdir('base')
subdir('cm')
subdir('wait')
subdir('transport')
subdir('rsocket')

# Every name is global here: the tests and the preload link this, and the version scripts hide it.
lib_internal = static_library('internal', lib_sources,
  include_directories: lib_includes,
  dependencies: [threads, ibverbs, libnl],
  pic: true)

lib_internal_dep = declare_dependency(
  link_with: lib_internal,
  include_directories: lib_includes,
  dependencies: [threads, ibverbs, libnl])
