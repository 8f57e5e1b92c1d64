test('abi', python, args: files('test_abi.py'),
  env: test_env + {'TEST_CC': ' '.join(cc.cmd_array())},
  depends: [librdmacm, librdmacm_archive],
  suite: 'host',
  timeout: 120)

# The test builds this itself, from an installation. The target gives the linters its flags.
executable('user', 'user.c', include_directories: public_includes, link_with: librdmacm,
  dependencies: ibverbs, build_by_default: false)
