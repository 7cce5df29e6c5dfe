version: v2
modules:
  - path: protos
lint:
  use: [STANDARD, COMMENTS]
breaking:
  use: [FILE]
  # The first release left these unset. A test holds them to their values.
  except: [FILE_SAME_GO_PACKAGE, FILE_SAME_JAVA_OUTER_CLASSNAME, FILE_SAME_JAVA_PACKAGE]
