apiVersion: apps/v1
kind: DaemonSet
metadata:
  {{- include "simmer.metadata" . | nindent 2 }}
spec:
  selector:
    matchLabels:
      {{- include "simmer.selector" . | nindent 6 }}
  updateStrategy:
    type: RollingUpdate
    rollingUpdate:
      maxUnavailable: {{ .Values.maxUnavailable }}
      # The data folder admits one gateway.
      maxSurge: 0
  template:
    metadata:
      labels:
        {{- include "simmer.selector" . | nindent 8 }}
      annotations:
        # Settings are read at start, so a change has to replace the pods.
        checksum/settings: {{ include "simmer.settings" . | sha256sum | quote }}
        {{- with .Values.podAnnotations }}
        {{- toYaml . | nindent 8 }}
        {{- end }}
    spec:
      # Either would let sandboxes outlive the container, and with it the watchdog that stops them
      # before another host takes them over.
      hostPID: false
      shareProcessNamespace: false
      {{- if .Values.hostNetwork }}
      hostNetwork: true
      dnsPolicy: ClusterFirstWithHostNet
      {{- end }}
      automountServiceAccountToken: false
      # A Service named simmer would add variables that look like the gateway's own.
      enableServiceLinks: false
      terminationGracePeriodSeconds: {{ add .Values.drainSeconds .Values.stopSeconds }}
      nodeSelector:
        {{- $platform := dict "kubernetes.io/os" "linux" "kubernetes.io/arch" "amd64" }}
        {{- toYaml (mergeOverwrite $platform .Values.nodeSelector) | nindent 8 }}
      {{- range $key := list "tolerations" "affinity" "priorityClassName" "serviceAccountName" }}
      {{- with index $.Values $key }}
      {{- toYaml (dict $key .) | nindent 6 }}
      {{- end }}
      {{- end }}
      {{- with .Values.image.pullSecrets }}
      imagePullSecrets:
        {{- toYaml . | nindent 8 }}
      {{- end }}
      containers:
        - name: simmer
          image: "{{ required "set image.repository" .Values.image.repository }}:{{ .Values.image.tag | default .Chart.AppVersion }}"
          imagePullPolicy: {{ .Values.image.pullPolicy }}
          command: [simmer, serve]
          securityContext:
            privileged: true
            runAsUser: 0
          env:
            - name: SIMMER_HOST_NAME
              valueFrom: {fieldRef: {fieldPath: spec.nodeName}}
            - name: POD_IP
              valueFrom: {fieldRef: {fieldPath: status.podIP}}
            - name: SIMMER_CLUSTER_LISTEN
              value: "{{ ternary "[$(POD_IP)]" "$(POD_IP)" .Values.ipv6 }}:{{ .Values.linkPort }}"
            - name: SIMMER_URL
              value: "http://{{ ternary "[::1]" "127.0.0.1" .Values.ipv6 }}:{{ .Values.port }}"
            - name: AWS_REGION
              value: {{ .Values.storage.region | quote }}
            {{- with .Values.storage.endpoint }}
            - name: AWS_ENDPOINT
              value: {{ . | quote }}
            {{- end }}
            {{- range list "SIMMER_DATABASE" "SIMMER_API_KEY" "AWS_ACCESS_KEY_ID" "AWS_SECRET_ACCESS_KEY" }}
            - name: {{ . }}
              valueFrom: {secretKeyRef: {name: {{ $.Values.secretName | quote }}, key: {{ . }}, optional: {{ hasPrefix "AWS_" . }}}}
            {{- end }}
            {{- with .Values.extraEnv }}
            {{- toYaml . | nindent 12 }}
            {{- end }}
          ports:
            - {name: http, containerPort: {{ .Values.port }}}
            - {name: link, containerPort: {{ .Values.linkPort }}}
          # A first start may have templates to publish.
          startupProbe:
            httpGet: {path: /health, port: http}
            periodSeconds: 2
            timeoutSeconds: 5
            failureThreshold: 300
          # Patient, since a restart ends every sandbox's processes.
          livenessProbe:
            httpGet: {path: /health, port: http}
            periodSeconds: 10
            timeoutSeconds: 5
            failureThreshold: 12
          readinessProbe:
            httpGet: {path: /ready, port: http}
            periodSeconds: 2
            timeoutSeconds: 5
          lifecycle:
            preStop:
              exec:
                # With no name it drains this host, whose name has a suffix if the node's was taken.
                command: [simmer, host, drain, --timeout, {{ int .Values.drainSeconds }}s]
          resources:
            {{- toYaml .Values.resources | nindent 12 }}
          volumeMounts:
            - {name: settings, mountPath: /etc/simmer, readOnly: true}
            - {name: data, mountPath: {{ .Values.dataDir | quote }}}
            - {name: ids, mountPath: /run/simmer}
            - {name: cgroups, mountPath: /sys/fs/cgroup}
            - {name: devices, mountPath: /dev}
            {{- with .Values.extraVolumeMounts }}
            {{- toYaml . | nindent 12 }}
            {{- end }}
      volumes:
        - name: settings
          configMap: {name: {{ include "simmer.name" . }}}
        - name: data
          hostPath: {path: {{ .Values.dataDir | quote }}, type: DirectoryOrCreate}
        # Sandboxes' user ids must be unique on the node.
        - name: ids
          hostPath: {path: /run/simmer, type: DirectoryOrCreate}
        - name: cgroups
          hostPath: {path: /sys/fs/cgroup, type: Directory}
        # A container's own /dev lacks the loop devices that are made after it starts.
        - name: devices
          hostPath: {path: /dev, type: Directory}
        {{- with .Values.extraVolumes }}
        {{- toYaml . | nindent 8 }}
        {{- end }}
