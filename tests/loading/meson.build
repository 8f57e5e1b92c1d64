# A sanitized build has no first stage.
if has_loader
  foreach name, arguments : {
    'any-program': [files('test_any_program.py'), 'AnyProgram', 'Silence'],
    'portable': [files('test_any_program.py'), 'OldGlibc'],
    'host-switch': files('test_host_switch.py'),
  }
    test('loading-' + name, python,
      args: arguments,
      env: test_env,
      suite: name == 'portable' ? ['host', 'long'] : 'host',
      timeout: 300)
  endforeach
endif

if get_option('b_sanitize') == 'none'
  test('loading-checkpoint', python,
    args: files('test_checkpoint.py'),
    env: test_env,
    suite: ['two-hosts', 'long'],
    timeout: 600)
endif
