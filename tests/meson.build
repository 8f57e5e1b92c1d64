check = dependency('check')

subdir('support')
