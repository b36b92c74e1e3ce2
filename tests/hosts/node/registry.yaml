version: 0.1
log: {level: warn}
storage:
  filesystem: {rootdirectory: /mnt/registry}
  maintenance:
    uploadpurging: {enabled: false}
    readonly: {enabled: true}
http:
  addr: 192.0.2.1:5000
  tls: {certificate: /etc/cluster/certificate.pem, key: /etc/cluster/key.pem}
auth:
  htpasswd: {realm: test, path: /etc/cluster/htpasswd}
