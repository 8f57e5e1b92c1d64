foreach transport, suite : {'shm': 'host', 'verbs': 'verbs'}
  test('capture-' + transport, python,
    args: [files('test_capture.py'), transport == 'shm' ? [] : 'Bytes'],
    env: test_env + {'TEST_TRANSPORT': transport},
    depends: [librspreload, rspreload],
    suite: suite,
    timeout: 400)
endforeach

# tshark takes long to start under emulation.
test('capture-verbs-long', python,
  args: [files('test_capture.py'), '-k', 'Decoding', '-k', 'test_threads',
    '-k', 'workers', '-k', 'holders'],
  env: test_env + {'TEST_TRANSPORT': 'verbs'},
  depends: [librspreload, rspreload],
  suite: ['verbs', 'long'],
  timeout: 900)
