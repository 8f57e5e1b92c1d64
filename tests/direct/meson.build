# It also runs under upstream's preload, which cannot share a process with a sanitizer.
direct_echo = executable('echo', 'echo.c', override_options: ['b_sanitize=none'])

foreach name, how : {'shm': ['SharedMemory', 'host'], 'verbs': ['Verbs', 'two-hosts'],
    'usual': ['Usual', ['two-hosts', 'long']],
    'fork': ['Fork', ['two-hosts', 'roce', 'long']]}
  test('direct-' + name, python,
    args: [files('test_direct.py'), how[0]],
    env: test_env,
    depends: [direct_echo, librspreload, librdmacm, rspreload],
    suite: how[1],
    timeout: 300)
endforeach
