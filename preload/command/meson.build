# The command, the tests and the fuzzer each take the objects that they use.
rules_and_status = declare_dependency(
  link_with: static_library('rules_and_status', rules_sources, status_sources,
    include_directories: preload_includes),
  include_directories: preload_includes,
  dependencies: lib_internal_dep)

way_to_preload = run_command('realpath', '--canonicalize-missing', '--no-symlinks', '--relative-to',
  get_option('prefix') / get_option('bindir'), get_option('prefix') / private_libdir,
  check: true).stdout().strip()

rspreload = executable('rspreload',
  'check.c',
  'doctor.c',
  'doctor_container.c',
  'doctor_host.c',
  'doctor_process.c',
  'explain.c',
  'import.c',
  'keygen.c',
  'table_view.c',
  'main.c',
  'mistakes.c',
  'order.c',
  'output.c',
  'probe.c',
  'probe_carrier.c',
  'probe_steps.c',
  'process.c',
  'process_list.c',
  'process_rules.c',
  'process_sockets.c',
  'process_tree.c',
  'program.c',
  'report.c',
  'run.c',
  'status.c',
  'summary.c',
  '../core/directory.c',
  go_plan_source,
  get_option('portable') ? files('../core/late_libraries.c', '../core/linkage.c') : [],
  c_args: [
    '-DWAY_TO_PRELOAD="@0@"'.format(way_to_preload),
    '-DMAIN_LIBRARY="lib@0@.so"'.format(librspreload.name()),
    '-DPRELOAD_DIR="@0@"'.format(get_option('prefix') / private_libdir),
    '-DDROP_IN_PATH="@0@"'.format(get_option('prefix') / examples_dir / 'systemd/rspreload.conf'),
  ],
  dependencies: [rules_and_status, cc.find_library('dl', required: false)],
  install: true)

install_data('completion.bash',
  rename: 'rspreload',
  install_dir: get_option('datadir') / 'bash-completion/completions')
