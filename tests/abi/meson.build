test('abi', python, args: files('test_abi.py'),
  env: test_env + {'TEST_CC': ' '.join(cc.cmd_array())},
  depends: [librdmacm, librdmacm_archive],
  suite: 'host',
  timeout: 120)
