# A sanitized build has no first stage, which is what loads the library for musl.
if has_loader and host_machine.cpu_family() == 'x86_64'
  test('with-musl', python, args: files('test_musl.py'), env: test_env, suite: 'host', timeout: 300)
  test('containers-with-musl', python,
    args: [files('../containers/test_runtime.py'), '-k', 'alpine'],
    env: test_env,
    suite: 'host',
    timeout: 200)
  test('with-musl-suites', find_program('../../scripts/test'),
    args: ['--musl', '--build', meson.project_build_root() / 'musl'],
    suite: ['host', 'long'],
    is_parallel: false,
    timeout: 3000)
endif
