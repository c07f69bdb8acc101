version: v2
lint:
  use: [STANDARD, COMMENT_SERVICE, COMMENT_RPC]
  except: [SERVICE_SUFFIX] # corral.v1.Control reads better on a command line.
  ignore: [unity] # Its shape is Unity's.
