{{ .Files.Get "files/crds.yaml" }}
