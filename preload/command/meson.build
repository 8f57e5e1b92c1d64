# The command, the tests and the fuzzer each take the objects that they use.
rules_and_status = declare_dependency(
  link_with: static_library('rules_and_status', rules_sources, status_sources,
    include_directories: preload_includes),
  include_directories: preload_includes,
  dependencies: lib_internal_dep)

rspreload = executable('rspreload',
  'check.c',
  'doctor.c',
  'doctor_container.c',
  'doctor_host.c',
  'doctor_process.c',
  'explain.c',
  'import.c',
  'keygen.c',
  'ledger_view.c',
  'main.c',
  'order.c',
  'output.c',
  'process.c',
  'process_addresses.c',
  'process_list.c',
  'process_rules.c',
  'program.c',
  'report.c',
  'run.c',
  'slips.c',
  'status.c',
  'summary.c',
  '../core/directory.c',
  get_option('portable') ? files('../core/late_libraries.c', '../core/quiet.c') : [],
  c_args: [
    '-DCOMMAND_DIR="@0@"'.format(get_option('prefix') / get_option('bindir')),
    '-DPRELOAD_DIR="@0@"'.format(get_option('prefix') / private_libdir),
    '-DDROP_IN_PATH="@0@"'.format(get_option('prefix') / examples_dir / 'systemd/rspreload.conf'),
  ],
  dependencies: [rules_and_status, cc.find_library('dl', required: false)],
  install: true)

install_data('completion.bash',
  rename: 'rspreload',
  install_dir: get_option('datadir') / 'bash-completion/completions')
