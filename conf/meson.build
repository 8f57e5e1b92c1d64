# Examples only: nothing goes where the preload looks for its rules.
install_data('rules.conf', 'memcached.conf', 'nginx.conf', 'postgresql.conf', 'redis.conf',
  install_dir: examples_dir)

configure_file(
  input: 'systemd/rspreload.conf.in',
  output: 'rspreload.conf',
  configuration: {'preload_dir': get_option('prefix') / private_libdir},
  install_dir: examples_dir / 'systemd')
