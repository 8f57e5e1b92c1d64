foreach name : ['layouts', 'proof']
  test('containers-' + name, python,
    args: files('test_@0@.py'.format(name)),
    env: test_env,
    suite: 'host',
    timeout: 400)
endforeach
